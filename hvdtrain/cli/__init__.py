"""The command line. Each command has one file, which turns its flags into settings."""
