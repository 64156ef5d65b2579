// Measures what the machine's threads can do at best.
#pragma once

#include "machine.h"

namespace logprobe {

double operations_per_second(Machine& machine, Format format);
double bytes_per_second(Machine& machine);

}  // namespace logprobe
