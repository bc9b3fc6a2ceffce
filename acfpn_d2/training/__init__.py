"""From a request to a plan, and from the plan to a run and its folder."""

from .plan import Plan, resolve
from .request import Request
from .trainer import Trainer
