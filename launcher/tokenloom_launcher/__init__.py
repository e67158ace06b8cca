"""The `tokenloom` command: settings, downloads and processes."""
