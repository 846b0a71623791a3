"""The options that change the scores, one file each."""
