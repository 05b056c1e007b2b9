"""The `onediff-webui` command."""
