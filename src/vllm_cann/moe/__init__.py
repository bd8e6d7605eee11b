"""MoE layers: routing, quantized experts, expert parallelism and EPLB."""
