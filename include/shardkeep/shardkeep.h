#pragma once

// All of the public API except shardkeep/mpi.h. Start reading at checkpointer.h.

#include "shardkeep/checkpointer.h"
#include "shardkeep/dtype.h"
#include "shardkeep/error.h"
#include "shardkeep/key.h"
#include "shardkeep/listing.h"
#include "shardkeep/state.h"
#include "shardkeep/value.h"
#include "shardkeep/view.h"
