from graphlib import TopologicalSorter

import grimp


def test_no_files_import_in_a_circle():
    """Imports for types and imports within functions count too."""
    graph = grimp.build_graph("vllm_cann", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError with the circle
    assert order.index("vllm_cann.ops.types") < order.index("vllm_cann.ops.interface")
