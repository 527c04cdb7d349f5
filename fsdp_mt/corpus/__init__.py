"""Text in: language pairs, parallel files, subwords and the data folder."""
