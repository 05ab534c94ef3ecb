"""Reports: results as tables and figures, and those as HTML, PDF, PNG, Markdown, LaTeX and CSV."""
