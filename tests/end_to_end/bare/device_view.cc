// Saves from the host, then prints what becomes of a load into a device view.

#include <shardkeep/shardkeep.h>

#include <iostream>

int main(int /*argc*/, char** argv) {
  float number = 1;
  shardkeep::Checkpointer checkpointer;
  shardkeep::State host;
  host.add("w", {.data = &number});
  checkpointer.save(host, argv[1]);

  shardkeep::State device;
  device.add("w", {.data = &number, .location = shardkeep::Location::cuda(0)});
  try {
    checkpointer.load(device, argv[1]);
  } catch (const shardkeep::Error& error) {
    std::cout << error.what() << '\n';
  }
}
