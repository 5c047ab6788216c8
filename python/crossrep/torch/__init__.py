"""The `torch.distributed` backend "crossrep", its wire formats, and elastic training.

Installing the package registers the backend, and so does this import.
"""

import crossrep_torch_plugin

from ._elastic import Elastic
from ._hook import WireState, wire_hook
from ._wire import all_reduce

crossrep_torch_plugin.register()

__all__ = ["Elastic", "WireState", "all_reduce", "wire_hook"]
