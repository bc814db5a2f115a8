"""What the library did in a call, and the text that says so."""
