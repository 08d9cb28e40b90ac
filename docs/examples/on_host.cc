#include "residence.h"

shardkeep::View resident_view(std::vector<float>& buffer, std::int64_t start,
                              const shardkeep::Dims& shape) {
  return {.data = buffer.data() + start, .dtype = shardkeep::DType::kF32, .shape = shape};
}

void update_resident(std::vector<float>& /*buffer*/) {}
void update_from_resident(std::vector<float>& /*buffer*/) {}
