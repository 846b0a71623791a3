"""Worker processes, their supervisors, and pools of supervisors on this machine or on Ray."""
