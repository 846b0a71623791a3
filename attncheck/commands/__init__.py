"""The command line's commands. Each parses, calls and prints, and imports what it needs only when it runs."""
