"""A job for tests that start ranks as real commands: rank_script.py TP TRANSPORT [FOLDER]."""

import json
import signal
import sys
import time

import torch
from helpers import assert_same_weights, assert_sharded, mlp, with_twin

import spectp

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
torch.manual_seed(0)
pg = spectp.ProcessGroup(int(sys.argv[1]), transport=sys.argv[2])
model, plain = with_twin(mlp(), pg=pg, example_inputs=torch.ones(1, 6))
model = spectp.zero.ShardedModel(model)
optimizers = [torch.optim.Adam(net.parameters()) for net in (model, plain)]


def step():
    x = torch.randn(pg.dp_world_size(), 3, 6)
    for net, optimizer, batch in zip(
        (model, plain), optimizers, (x[pg.dp_local_rank()], x), strict=True
    ):
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()


step()
if len(sys.argv) < 4:  # until the test ends it
    print("running", flush=True)
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        step()
else:
    spectp.checkpoint.save(sys.argv[3], model, optimizers[0])
    restored = mlp()
    spectp.init_module(restored, pg=spectp.ProcessGroup(), mode="col")
    spectp.checkpoint.load(sys.argv[3], restored)
    assert_same_weights(restored, plain)
    assert_sharded(restored)
    sys.stdout.write(json.dumps([pg.transport("tp"), pg.transport("dp")]) + "\n")
