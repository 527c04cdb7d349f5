"""Writes models for CTranslate2."""
