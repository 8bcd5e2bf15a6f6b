"""The lab: arms, trials, the store, and where trials run.

Nothing is imported here, so that `actlab report` can read a folder without loading torch.
"""
