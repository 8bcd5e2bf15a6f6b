"""Runs a Ray cluster of two nodes and prints its address. A line on stdin kills the second; its end, both."""

import os
import sys
from unittest.mock import patch

from ray._private.node import Node
from ray.cluster_utils import Cluster

# The dashboard's process starts even without a dashboard. With usage reporting off it still asks cloud
# metadata servers where it is, and tells Ray's makers that reporting is off. So it is not started.
with patch.object(Node, "start_api_server"):
    cluster = Cluster()
    nodes = []
    for name in ("head", "second"):
        os.environ["TEST_NODE"] = name
        nodes.append(cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True))

print(cluster.address, flush=True)
for _ in sys.stdin:
    cluster.remove_node(nodes[1], allow_graceful=False)
    print("killed", flush=True)
cluster.shutdown()
