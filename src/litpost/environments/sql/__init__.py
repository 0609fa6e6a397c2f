"""An agent that answers questions by exploring a SQLite database."""
