"""What is drawn in a report's figures, and how it looks."""
