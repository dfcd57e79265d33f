// Chooses the handlers for this system.
#pragma once

#ifdef _WIN32
#include "endings_windows.h"
#else
#include "endings_posix.h"
#endif
