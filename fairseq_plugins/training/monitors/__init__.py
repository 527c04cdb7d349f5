"""What a run reports beside its loss."""
