"""The `torch.distributed` backend "crossrep". Installing the package registers it, and so does this import."""

import crossrep_torch_plugin

crossrep_torch_plugin.register()

__all__: list[str] = []
