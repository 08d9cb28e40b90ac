#pragma once

// All of the public API except mpi.h and nccl.h. Start reading at checkpointer.h.

#include "shardkeep/checkpointer.h"
#include "shardkeep/dtype.h"
#include "shardkeep/error.h"
#include "shardkeep/key.h"
#include "shardkeep/listing.h"
#include "shardkeep/manager.h"
#include "shardkeep/megatron.h"
#include "shardkeep/memory.h"
#include "shardkeep/options.h"
#include "shardkeep/report.h"
#include "shardkeep/saving.h"
#include "shardkeep/state.h"
#include "shardkeep/value.h"
#include "shardkeep/view.h"
