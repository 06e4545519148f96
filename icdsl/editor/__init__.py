"""What an editor needs: the formatter and the language server."""
