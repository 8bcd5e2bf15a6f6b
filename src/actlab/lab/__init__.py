"""The lab: arms, trials, the store, and where trials run."""
