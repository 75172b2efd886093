"""What is known about a build: its schema, and its forms as text and as HTML."""
