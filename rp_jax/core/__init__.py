"""What everything else stands on: errors, hashing, sparse rows, dtypes and block sizes."""
