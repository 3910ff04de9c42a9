// A program with no Python reads the profile too. tests/ops/test_profile.py has the damaged files.
#include "comm/profile/profile.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "comm/profile/json.h"

namespace flashcomm {
namespace {

TEST(Profile, AReleasedFileOfFormat1OpensWhole) {
  const ProfileKey key{"AMD EPYC (x86_64, cpu family 25, model 17)", "shm", 2};
  setenv("FLASHCOMM_PROFILE", TEST_DATA "/profile-v1.json", 1);
  const Tuning tuning = load_profile(key).value_or(Profile{}).tuning;
  unsetenv("FLASHCOMM_PROFILE");
  EXPECT_EQ(tuning.fc1_min_tokens, 32);
  EXPECT_EQ(tuning.overlap_min_tokens, Thresholds::kUntuned);
  ASSERT_EQ(tuning.routes.size(), 2U);
  Call call{.op = Op::kMmAllReduce, .tokens = 512, .cols = 576, .all_shards = 576};
  ASSERT_TRUE(tuning.apply(call, "float32"));
  EXPECT_EQ(std::tuple(call.fusion, call.comm_mode, call.chunks), std::tuple(Fusion::kOn, CommMode::kAiv, 4));
  EXPECT_EQ(default_profile_path(key).filename(), "amd-epyc-x86-64-cpu-family-25-model-17-shm-2.json");
}

TEST(Json, ReadsEscapesAndNesting) {
  const Json json = Json::parse(R"( {"a": [1, {}, []], "b\n": "\"\u0041\u00e9\u4e2d\\", "a": null} )");
  EXPECT_EQ(json.items.at(0).items.size(), 3U);
  EXPECT_EQ(json.find("a")->kind, Json::Kind::kNull);
  EXPECT_EQ(json.find("b\n")->text, "\"Aé中\\");
  EXPECT_EQ(json.find("c"), nullptr);
}

TEST(Json, RefusesEveryTruncationAndOtherMistakes) {
  const std::string whole = R"({"a": [1, true], "b": "x\u00e9\n"})";
  for (size_t length = 0; length < whole.size(); ++length) {
    EXPECT_THROW(Json::parse(whole.substr(0, length)), std::invalid_argument) << length;
  }
  for (const char* text : {"[1,]", "[1 2]", "{a: 1}", "[tru]", "[] []", R"("\x")"}) {
    EXPECT_THROW(Json::parse(text), std::invalid_argument) << text;
  }
}

}  // namespace
}  // namespace flashcomm
