"""Connectors as another party would write them. They store nothing, and note what is called."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)

CALLS = []


class Hooked(KVConnectorBase_V1):
    def wait_for_layer_load(self, layer_name):
        CALLS.append(("load", layer_name))

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        # Layers write their keys between the hooks, or for MLA just before.
        slot = int(attn_metadata.batch.slot_mapping[0])
        block = slot // self._vllm_config.cache_config.block_size
        CALLS.append(("save" if kv_layer.keys[block].cpu().any() else "save nothing", layer_name))

    def wait_for_save(self):
        CALLS.append(("end", None))

    def start_load_kv(self, forward_context, **kwargs):
        pass

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        pass

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()


class Unhooked(Hooked):
    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config):
        return False
