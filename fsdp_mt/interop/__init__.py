"""Other libraries' models: transformers and CTranslate2. Both are optional."""
