// What the stand-ins for CANN's libraries share. src/vllm_cann/simulator/cann.py is the other half.
#pragma once

#include <cstdint>
#include <initializer_list>

#define EXPORT extern "C" __attribute__((visibility("default")))

constexpr int kSuccess = 0, kNotSupported = 207000;

// Python writes these fields, so that the commonest questions are answered without it.
struct Stream {
    int64_t graph;        // being captured, or 0
    int64_t is_updating;  // inside a task update
};

// Counts one kernel, and notes its stream for the operator that is being dispatched.
int launch(Stream* stream);

// Calls a method of the Python device.
int ask(const char* call, std::initializer_list<int64_t> arguments);

// The same for a collective, which counts as a launch and belongs to no operator.
int communicate(Stream* stream, const char* call, std::initializer_list<int64_t> arguments);

int open_device();
bool is_hollow();

// Fails a call to a function that torch_npu links to, but that nothing here models.
int refuse(const char* name);
