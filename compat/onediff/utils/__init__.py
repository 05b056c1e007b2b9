"""Only `import_utils` is here."""
