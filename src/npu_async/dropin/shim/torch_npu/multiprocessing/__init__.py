from torch_npu.multiprocessing import reductions as reductions
