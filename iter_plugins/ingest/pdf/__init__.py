"""Reading PDF files: their lines, and the tables and headings that those make."""
