"""An adapter that cannot write its own call, so that its reproducer makes the call through attncheck."""

from pinned_kernel import loses_last_key

from attncheck import Backend, Outputs


class Adapter(Backend):
    layout = "bhsd"
    dtypes = ("fp16",)
    features = ("dense",)

    def forward(self, call):
        return Outputs(loses_last_key(*(x.transpose(1, 2) for x in (call.q, call.k, call.v))).transpose(1, 2))
