"""`torch.compile` takes a transformed call as one node, and traces through it later.

Saying so imports Dynamo, which takes a second: only a compilation imports this module.
"""

import torch

from einsmith.torch import transforms

transformed_results = torch.compiler.allow_in_graph(transforms.transformed_results)  # type: ignore[no-untyped-call]
