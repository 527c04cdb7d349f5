"""What reading and preparing share: languages, lines of text, subwords and the data folder."""
