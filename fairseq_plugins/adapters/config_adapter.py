"""The private parts of the libraries in which fairseq keeps its options."""

import argparse

from hydra._internal.utils import create_config_search_path
from omegaconf import DictConfig

__all__ = ["create_config_search_path", "flag_types", "has_flag", "parent_of", "root_of"]


def root_of(node: DictConfig) -> DictConfig:
    return node._get_root()


def parent_of(node: DictConfig) -> DictConfig:
    return node._get_parent()


def has_flag(parser: argparse.ArgumentParser, flag: str) -> bool:
    return flag in parser._option_string_actions


def add_choice(parser: argparse.ArgumentParser, flag: str, value: str) -> None:
    action = parser._option_string_actions[flag]
    action.choices = [*(action.choices or ()), value]


def flag_types(parser: argparse.ArgumentParser) -> dict[str, object]:
    """The type of each option, by its name. A switch counts as bool."""
    return {
        action.dest: bool if isinstance(action, argparse._StoreConstAction) else action.type
        for action in parser._actions
    }
