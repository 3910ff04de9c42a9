#pragma once

#define FLASHCOMM_API __attribute__((visibility("default")))
