"""Small parts that every layer uses: files, text, config and the plugin bus."""
