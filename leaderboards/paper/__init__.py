"""What goes into a paper: tables, figures, a paragraph of methods, and an archive for an audit."""
