"""What a run of the user's own code depended on, so that it is reused only while that is unchanged."""
