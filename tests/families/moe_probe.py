"""A worker extension that counts the kernels of the last MoE block in each eager step."""

from collections import Counter

from benchmarks.ranks import Probe


class MoEProbe(Probe):
    def start_probe(self):
        Probe.start_probe(self)
        model, counts, before = self.get_model(), self._counts, Counter()
        block = [module for module in model.modules() if hasattr(module, "experts")][-1]
        self.more_facts = facts = {"moe_kernels": [], "moe_ai_cpu": []}

        def totals():
            return counts.kernels + Counter({("ai_cpu", n): c for n, c in counts.ai_cpu.items()})

        def enter(*_):
            before.clear()
            before.update(totals())

        def leave(*_):
            names = [*(totals() - before).elements()]
            facts["moe_kernels"].append([name for name in names if isinstance(name, str)])
            facts["moe_ai_cpu"] += [name[1] for name in names if isinstance(name, tuple)]

        block.gate.register_forward_hook(
            lambda *call: facts.update(logits_dtype=str(call[2][0].dtype))
        )
        block.register_forward_pre_hook(enter)
        block.register_forward_hook(leave)
