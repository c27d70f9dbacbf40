from .auditing import Audit, audit
from .index import holistic_equity_index
from .rebalancing import Rebalanced
from .transforms import Counterfactuald, RandCounterfactualBatchd, RandCounterfactuald

__all__ = [
    "Audit",
    "Counterfactuald",
    "RandCounterfactualBatchd",
    "RandCounterfactuald",
    "Rebalanced",
    "audit",
    "holistic_equity_index",
]
