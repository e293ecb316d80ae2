"""SAVi and STATM-SAVi. Shapes: B batch, T frames, N slots, D slot width, P positions, C channels."""
