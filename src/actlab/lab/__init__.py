"""The lab: arms -> run specs -> workers -> stored records -> a result.

Nothing is imported here, so that `actlab --help` and `actlab report` do not load torch.
"""
