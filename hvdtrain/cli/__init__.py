"""One file per command: flags in, settings out."""
