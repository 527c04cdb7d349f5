"""The formats in which translators and shared tasks exchange translations."""
