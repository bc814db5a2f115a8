"""The transform as a plugin for `thunder.compile`."""

from __future__ import annotations

from typing import Any

from thunder.core.recipe import Plugin
from thunder.plugins import register_plugin

from thunder_contracts.transform import ContractTransform


class ContractsPlugin(Plugin):
    """Adds `ContractTransform`, and takes its keywords. With the defaults, it is also known as "contracts".

    Example:
        >>> model = thunder.compile(model, plugins=[ContractsPlugin(cuda_graphs=True)])
    """

    def __init__(self, **options: Any) -> None:
        self._transform = ContractTransform(**options)

    def setup_transforms(self) -> list[ContractTransform]:
        return [self._transform]


register_plugin("contracts", ContractsPlugin)
