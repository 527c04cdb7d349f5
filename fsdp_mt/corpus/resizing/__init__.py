"""Changes a trained model's subwords: more pieces for new text, or fewer for a data folder."""
