"""What runs inside the script's processes. It imports no library before the script does."""
