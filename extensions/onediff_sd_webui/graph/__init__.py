"""Weight-free graphs: the op table, the recorder and the file form."""
