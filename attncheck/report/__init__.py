"""Renders a report for the terminal, and as HTML, JUnit XML and Markdown. Nothing here imports torch."""
